from fedward_deploy.cli import main

main()
