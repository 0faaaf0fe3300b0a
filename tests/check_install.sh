#!/usr/bin/env bash
# Installs realatm from a wheel, then from a git URL, in a fresh environment outside the checkout, and uses it there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
export PATH="$work/env/bin:$PATH" REALATM_CACHE="$work/cache" WANDB_ERROR_REPORTING=false
pip wheel --quiet --no-deps --wheel-dir wheels "$checkout"

for origin in wheels/realatm-*.whl "git+file://$checkout"; do
  pip install --quiet --constraint "$checkout/constraints.txt" "$origin"
  site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  test -f "$site/realatm/py.typed"
  diff -r "$checkout/src/realatm/ui/static" "$site/realatm/ui/static"
  test ! -e "$site/src"
  test ! -e "$site/conf"
  HF_HUB_OFFLINE=1 bash -e <<COMMANDS
realatm --version
realatm simulate "$site/skimage/data/text.png" -o hazy.mp4 --frames 12 --overwrite
realatm restore hazy.mp4 --overwrite
realatm restore hazy.mp4 --preview --overwrite
realatm restore "$site/skimage/data/text.png" -o text.png --overwrite
COMMANDS
  realatm-train experiment=realatm data.batch=2 data.crop=48 data.workers=0 data.validation_pairs=2 data.test_pairs=2 \
    schedule.epochs=1 schedule.iterations=2 out=run
  test -f run/model.safetensors
  rm -r run
  pip uninstall --quiet --yes realatm
done
echo "Both installs work."
