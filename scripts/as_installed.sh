# Sourced by the scripts beside it: enters a scratch folder in which the source is laid out as it installs.
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/tritune"
ln -s "$root"/{agent,common,coordinator,proto} "$root"/library/*.py "$scratch/tritune"
cd "$scratch"
