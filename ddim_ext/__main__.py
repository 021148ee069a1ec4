from ddim_ext.cli import main

main()
