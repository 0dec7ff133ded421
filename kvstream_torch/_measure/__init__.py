"""What a setting costs and loses: evaluate, plan, bench and parity."""
