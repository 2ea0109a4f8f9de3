#!/bin/bash
#SBATCH --job-name=latentserve
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0

# With `latentserve` on the PATH of all nodes:
#   LATENTSERVE_API_KEY=... sbatch [--nodes=N] deploy/serve.sbatch deepseek-ai/DeepSeek-V3.1 --dp 16
set -euo pipefail

LATENTSERVE_SECRET=$(openssl rand -hex 32)
export LATENTSERVE_SECRET
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
echo "the API will be at http://$head:8000/v1"

# shellcheck disable=SC2016 # each node's own shell knows its rank
srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    bash -c 'exec latentserve serve --node-rank "$SLURM_NODEID" "$@"' latentserve \
    --nnodes "$SLURM_JOB_NUM_NODES" --dist-init-addr "$head:29500" --host 0.0.0.0 --port 8000 "$@"
