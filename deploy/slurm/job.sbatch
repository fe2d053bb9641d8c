#!/bin/sh
# Runs a script against one HERDS node per task, and ends with the script's exit status:
#
#     sbatch deploy/slurm/job.sbatch my_script.py ARGS...
#
# Submit it from a directory that every host sees, with herdsctl on the PATH. Options of sbatch,
# such as --nodes 4 --ntasks 64, override the lines below.
#
#SBATCH --job-name=herds
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --time=30
exec herdsctl launch "$@"
