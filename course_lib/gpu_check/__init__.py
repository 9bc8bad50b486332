"""`course check-gpu`: every model world and route on a device, held against the CPU."""
