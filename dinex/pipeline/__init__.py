"""The job file, and the stages that it stands for."""
