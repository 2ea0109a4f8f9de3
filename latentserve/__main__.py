from latentserve.launch.cli.main import main

main()
