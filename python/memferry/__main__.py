from memferry.cli.main import main

main()
