"""How a member comes back to a job after its supervisor was killed, its node rebooted, or its disk was wiped."""
