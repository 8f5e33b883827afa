#!/usr/bin/env bash
# Builds in place, runs the GPU tests and the benchmarks, and writes one report. Needs no network.
#   bench/gpu_check.sh [build] [tests] [kernels] [settings] [training]
# The default is `build tests kernels`. `settings` sweeps the kernels' launch settings, and
# `training` times the paper's efficiency table.
# DATA is the directory of the papers' data; without it the benchmarks generate data.
# OUT is the output directory of the report.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} output_directory=${OUT:-.} status=0

# Compiling dominates the time, so it is spread over one process per core.
run_parallel() {
  OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 "$python" -m pytest -q -n "$(nproc)" --dist worksteal "$@"
}

# Timing runs afterwards in a single process, with the compilers' caches filled.
run_benchmarks() {
  run_parallel --compile-only --benchmark-disable ${DATA:+--data "$DATA"} "$@" || status=1
  "$python" -m pytest -q --benchmark-only --benchmark-quiet ${DATA:+--data "$DATA"} "$@" || status=1
}

run_parts() {
  nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv || return
  for part in "$@"; do
    case $part in
      build) "$python" setup.py --quiet build_ext --inplace || return ;;
      tests) run_parallel -m gpu || status=1 ;;
      kernels) run_benchmarks bench/test_{gpu,propagate,graph_ops,softmax}.py ;;
      settings) run_benchmarks --long bench/test_*_settings.py ;;
      training) run_benchmarks --long bench/test_efficiency.py ;;
      *) echo "unknown part $part: expected build, tests, kernels, settings or training" && return 2 ;;
    esac
    echo "Finished $part after $SECONDS s"
  done
  return $status
}

(($#)) || set -- build tests kernels
run_parts "$@" 2>&1 | tee "$output_directory/gpu-report.txt"
