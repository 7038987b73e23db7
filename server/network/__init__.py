"""What lies between the server and the devices: an emulated network, or a measured one."""
