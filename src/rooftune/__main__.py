from rooftune.cli import main

main()
