from occfm_worker.commands.main import main

main()
