from joulefl.cli import main

main()
