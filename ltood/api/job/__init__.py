"""The processes, Trainer and loggers of one job."""
