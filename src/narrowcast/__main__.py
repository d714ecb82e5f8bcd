from narrowcast.cli.app import main

main()
