from dinex.cli import main

main()
