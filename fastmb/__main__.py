from fastmb.cli import main

main()
