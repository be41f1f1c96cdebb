"""FORWARDING."""

import runpy

if __name__ == "__main__":
    runpy.run_module("arcaeon_instrument.demo.agent", run_name="__main__")
