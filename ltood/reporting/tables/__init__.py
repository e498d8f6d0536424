"""The tables and sentences that every view shows."""
