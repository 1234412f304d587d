"""Running a scenario on one machine: on loopback daemons, in containers or in the simulator."""
