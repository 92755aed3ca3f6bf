from spin.cli import main

main()
