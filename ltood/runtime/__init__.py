"""The machine and the job: devices, processes, progress and downloads."""
