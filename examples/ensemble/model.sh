#!/bin/bash
# Stands for a model: it takes a while, and saves its state when it is told to end.
name=${1%.nml}
trap 'echo "$name" >>saved; exit 0' TERM
case $name in
  hangs) sleep 86400 & ;;
  fails) echo "the time step is too long" >&2 && exit 1 ;;
  *) sleep "${MODEL_SECONDS:-5}" & ;;
esac
wait $! || { sleep 0.1; exit 1; }  # the signal may reach the child first
cp "$1" "$name.out"
echo "$name" >>finished
