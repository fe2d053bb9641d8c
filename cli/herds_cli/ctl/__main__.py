from herds_cli.ctl import main

main()
