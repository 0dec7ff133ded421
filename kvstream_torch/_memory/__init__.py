"""What a job costs in memory, and the sizes that are chosen from that."""
