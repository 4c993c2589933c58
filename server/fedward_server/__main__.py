from fedward_server.cli import main

main()
