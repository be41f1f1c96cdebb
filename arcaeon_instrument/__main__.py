from arcaeon_instrument.cli.main import main

main()
