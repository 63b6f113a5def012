# Runs one command of the centre's own mpicluster, in a login shell there. It needs only bash, tar,
# cmp and coreutils, so it works with any version. login.py sets the mpicluster_ variables first.
#
# The input goes on with the archive, and then with a signal's name on each line. The output is the
# command's own, then the mark and how it ended.

exec 3>&1 >&2 # what `module load` or a logout file prints is no part of the output

mpicluster_are_same() {
  cmp -s "$1" "$2" && [ "$(stat -c %a "$1")" = "$(stat -c %a "$2")" ]
}

# Each file is replaced whole, as a job may be reading it. One that is the same stays, so that its
# ctime tells when it last changed.
mpicluster_unpack() (
  set -eo pipefail
  mkdir -p -m 700 -- "$mpicluster_folder"
  cd -- "$mpicluster_folder"
  new=$(mktemp -d .new.XXXXXX)
  trap 'command rm -rf "$new"' EXIT
  head -c "$mpicluster_size" >"$new/archive"
  [ "$(wc -c <"$new/archive")" -eq "$mpicluster_size" ]
  tar -x --no-same-owner -f "$new/archive" -C "$new"
  # A module that was deleted on the laptop must not be imported here.
  if [ -f "$mpicluster_list" ]; then
    while IFS= read -rd '' file; do
      [ -e "$new/files/$file" ] || command rm -f "./$file"
    done <"$mpicluster_list"
  fi
  for file in "${mpicluster_files[@]}"; do
    mkdir -p "./$(dirname "$file")"
    mpicluster_are_same "$new/files/$file" "./$file" || command mv -fT "$new/files/$file" "./$file"
  done
  mkdir -p "./$mpicluster_cwd"
)

mpicluster_run() {
  eval "$mpicluster_command"' "$@" >&3 3>&-'
}

mpicluster_end() {
  printf '%s%s' "$mpicluster_mark" "$1" >&3
  exit
}

set +eu
cd || mpicluster_end no-folder
mpicluster_folder=$(set -u && eval "printf %s $mpicluster_folder") || mpicluster_end no-folder
if [ "$mpicluster_size" != 0 ]; then
  mpicluster_unpack
  [ $? = 0 ] || mpicluster_end no-folder # within a condition, its `set -e` would not count
fi
cd -- "$mpicluster_folder/$mpicluster_cwd" 2>/dev/null

# A word that holds the mark names a file whose content is wanted on the laptop.
if [[ ${mpicluster_words[*]} == *"$mpicluster_mark"* ]]; then
  mpicluster_page=$(mktemp) || mpicluster_end 1
  trap 'command rm -f "$mpicluster_page"' EXIT
  mpicluster_words=("${mpicluster_words[@]/"$mpicluster_mark"/"$mpicluster_page"}")
fi

# With no terminal, ssh passes on neither Ctrl-C nor a hangup. The command gets a process group of
# its own, to which we send them.
set -m
mpicluster_run "${mpicluster_words[@]}" </dev/null &
mpicluster_job=$!
set +m
{
  while read -r signal; do kill -"$signal" -- "-$mpicluster_job"; done
  kill -HUP -- "-$mpicluster_job"
} <&0 >/dev/null 2>&1 3>&- &
mpicluster_relay=$!
wait "$mpicluster_job" 2>/dev/null
mpicluster_status=$?
disown "$mpicluster_relay" 2>/dev/null # or bash would tell of its death
kill -KILL "$mpicluster_relay" 2>/dev/null

# A user's script may end with these too.
if [[ $mpicluster_status == 12[67] ]] && ! (mpicluster_run --version) </dev/null &>/dev/null 3>&1; then
  mpicluster_end no-command
fi
[ -z "$mpicluster_page" ] || cat "$mpicluster_page" >&3
mpicluster_end "$mpicluster_status"
