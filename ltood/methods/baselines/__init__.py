"""Published methods that ltood compares with, one in each file."""
