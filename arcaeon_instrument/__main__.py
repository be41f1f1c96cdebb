from arcaeon_instrument._internal.cli.main import main

main()
