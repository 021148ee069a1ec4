from ddim_ext.io import reports
from ddim_ext.io.reports import latex_table


def test_users_text_stays_text_in_tables():
    rows = [{"name": "=a|<b>[c](d)\n*e* snake_case", "value": -0.5}]
    assert reports.csv_table(rows).splitlines()[1].startswith("\"'=a|")
    assert reports.markdown_table(rows).splitlines()[2] == r"| =a\|\<b\>\[c\](d) \*e\* snake_case | -0.5 |"


def test_latex_keeps_text_as_text():
    table = latex_table([{"a_b": r"[1] \input{x} 5% & $y$ ~^#<", "error": 0.12345, "error_standard_error": 0.00456}])
    assert table.splitlines()[2] == r"a\_b & error \\"
    assert table.splitlines()[4] == (
        r"{[}1{]} \textbackslash{}input\{x\} 5\% \& \$y\$ \textasciitilde{}\textasciicircum{}\#\textless{}"
        r" & 0.123 $\pm$ 0.0046 \\"
    )
