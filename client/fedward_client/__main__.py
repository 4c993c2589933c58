from fedward_client.cli import main

main()
