from ddim_ext.io import reports


def test_users_text_stays_text_in_tables():
    rows = [{"name": "=a|<b>[c](d)\n*e* snake_case", "value": -0.5}]
    assert reports.csv_table(rows).splitlines()[1].startswith("\"'=a|")
    assert reports.markdown_table(rows).splitlines()[2] == r"| =a\|\<b\>\[c\](d) \*e\* snake_case | -0.5 |"
