# shellcheck shell=bash
# Fetches Debian or Ubuntu packages into .tools/ without installing them, as any user.

TOOLS=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.tools

# Runs apt-get or apt-cache with the system's sources, but lists and downloads of our own.
private_apt() {
    local program=$1
    shift
    "$program" -qq -o Dir::State::Lists="$TOOLS/apt/lists" -o Dir::Cache="$TOOLS/apt/cache" \
        -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)" "$@"
}

refresh_package_lists() {
    command -v apt-get >/dev/null || return
    mkdir -p "$TOOLS/apt/lists/partial" "$TOOLS/apt/cache/archives/partial" || return
    [ -z "$(find "$TOOLS/apt" -maxdepth 1 -name refreshed -mmin -60)" ] || return 0
    # One unreachable source must not stop us; the download says if ours is the one.
    private_apt apt-get update >"$TOOLS/apt/update.log" 2>&1 && touch "$TOOLS/apt/refreshed"
    return 0
}

# usage: unpack_package PACKAGE DIR. The package alone, without what it depends on.
unpack_package() {
    refresh_package_lists && mkdir -p "$2" || return
    (cd "$TOOLS/apt/cache/archives" && private_apt apt-get download "$1") && unpack_downloads "$2"
}

unpack_downloads() {
    local archive
    for archive in "$TOOLS"/apt/cache/archives/*.deb; do
        dpkg-deb --extract "$archive" "$1" && rm "$archive" || return
    done
}

# usage: unpack_program PROGRAM PACKAGE... Leaves .tools/bin/PROGRAM, which finds its own libraries.
unpack_program() {
    local program=$1 directory
    refresh_package_lists &&
        private_apt apt-get install --yes --download-only --reinstall --no-install-recommends "${@:2}" &&
        unpack_downloads "$TOOLS/root" || return
    for directory in usr/bin usr/sbin bin sbin; do
        [ -x "$TOOLS/root/$directory/$program" ] || continue
        mkdir -p "$TOOLS/bin"
        cat >"$TOOLS/bin/$program" <<EOF
#!/bin/sh
root=\${0%/*}/../root
export LD_LIBRARY_PATH="\$root/usr/lib/$(uname -m)-linux-gnu:\$root/lib/$(uname -m)-linux-gnu"
exec "\$root/$directory/$program" "\$@"
EOF
        chmod +x "$TOOLS/bin/$program"
        return
    done
    return 1
}

# usage: unpack_root DIR PACKAGE... A root file system of these packages and all that they depend on, unless DIR is that
# already. No package's script is run, so no service starts.
unpack_root() {
    local part=$1.part archive directory
    [ "$(cat "$1/.packages" 2>/dev/null)" != "${*:2}" ] || return 0
    refresh_package_lists && rm -rf "$1" "$part" && mkdir -p "$part/archives/partial" || return
    # With an empty status file, apt fetches every dependency too.
    private_apt apt-get install --yes --download-only --no-install-recommends \
        -o Dir::State::status=/dev/null -o Dir::Cache::archives="$part/archives" "${@:2}" || return
    for directory in bin sbin lib lib64; do
        mkdir -p "$part/usr/$directory" && ln -s "usr/$directory" "$part/$directory" || return
    done
    for archive in "$part"/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$archive" | tar -x --keep-directory-symlink -C "$part" || return
    done
    echo "${*:2}" >"$part/.packages" && rm -r "$part/archives" && mv "$part" "$1"
}

# usage: unpack_kernel RELEASE METAPACKAGE DIR. The x86-64 kernel of any release of Debian, from DEBIAN_MIRROR or else
# from the mirror that this system uses.
unpack_kernel() {
    local mirror kernel
    # shellcheck disable=SC2016 # The variable is apt's.
    mirror=${DEBIAN_MIRROR:-$(private_apt apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)}
    if [ -z "$mirror" ]; then
        echo "This system has no Debian mirror among its package sources. Set DEBIAN_MIRROR to one." >&2
        return 1
    fi
    # Within this function, apt has lists of that release alone.
    local TOOLS=$TOOLS/$1
    mkdir -p "$TOOLS" || return
    echo "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$TOOLS/sources.list"
    printf '%s "%s";\n' Dir::Etc::SourceList "$TOOLS/sources.list" Dir::Etc::SourceParts - \
        Dir::State::Status /dev/null >"$TOOLS/apt.conf"
    local -x APT_CONFIG=$TOOLS/apt.conf
    refresh_package_lists &&
        kernel=$(private_apt apt-cache depends "$2" | awk '/Depends: linux-image/ { print $2 }') &&
        [ -n "$kernel" ] && unpack_package "$kernel" "$3"
}
