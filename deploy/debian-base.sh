#!/bin/sh
# Makes the image localhost/nnhal-base from Debian's packages, for machines that can pull none. Needs root.
set -eu
container=$(buildah from scratch)
trap 'buildah rm "$container" >/dev/null' EXIT
root=$(buildah mount "$container")
debootstrap --variant=minbase --include=python3,python3-venv bookworm "$root"
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/usr/share/doc
# pip and uv are to trust what this machine trusts.
trusted=/etc/ssl/certs/ca-certificates.crt
install -D -m 644 $trusted "$root$trusted"
buildah config --env PATH=/usr/sbin:/usr/bin --env PIP_CERT=$trusted --env SSL_CERT_FILE=$trusted "$container"
buildah commit --quiet "$container" localhost/nnhal-base
