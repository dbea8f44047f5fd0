# shellcheck shell=bash
# Settings and helpers for the pipeline scripts. The settings come from environment variables. They
# are validated here, and are never evaluated as shell code.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

exit_with_error() {
    echo "error: $*" >&2
    exit 2
}

# validate_setting VARIABLE PATTERN EXAMPLE: exit unless VARIABLE is empty or matches PATTERN. This
# rejects values that a tool could interpret as an option or a command.
validate_setting() {
    local value=${!1:-} LC_ALL=C
    [[ -z $value || $value =~ ^($2)$ ]] ||
        exit_with_error "$1 is ${value@Q}; expected something like $3."
}

name_pattern='[a-z0-9][a-z0-9._-]*'
validate_setting ENGINE 'docker|podman|buildah' 'docker, podman or buildah'
validate_setting REGISTRY "(localhost|$name_pattern\.$name_pattern|$name_pattern:[0-9]+)(/$name_pattern)*" registry.example.com/team
validate_setting IMAGE "$name_pattern(/$name_pattern)*" kimi-server
validate_setting TAG '[A-Za-z0-9_][A-Za-z0-9._-]{0,127}' 1.0
validate_setting BASE_IMAGE '[a-z0-9][A-Za-z0-9._:/@-]*' vllm/vllm-openai-rocm:nightly
validate_setting DRAFT_MODEL '[A-Za-z0-9_][A-Za-z0-9._/-]*' 'z-lab/Kimi-K2.5-DFlash, or none'
validate_setting DRAFT_REVISION '[A-Za-z0-9_][A-Za-z0-9._/-]*' 'main, or a commit'
validate_setting GPU_ARCH 'gfx[0-9a-f]+' 'gfx942 or gfx950'

engine=${ENGINE:-docker}
command -v "$engine" > /dev/null ||
    exit_with_error "$engine is not installed. Install it, or set ENGINE to docker, podman or buildah."
base_image=${BASE_IMAGE:-$(sed -n 's/^ARG BASE_IMAGE=//p' Dockerfile.mi300x)}
# shellcheck disable=SC2034 # deploy/build does not use it
report_directory=${REPORTS:-reports}
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT

get_image_id() {
    if [[ $engine == buildah ]]; then
        buildah inspect --type image --format '{{.FromImageID}}' "$1"
    else
        "$engine" image inspect --format '{{.Id}}' "$1"
    fi ||
        exit_with_error "the image $1 does not exist. Run deploy/build with the same settings first."
}

# Print the image's full name. The default tag consists of the commit, the base image's tag and a
# hash. The hash is needed because a tag such as `nightly` refers to a different image every day.
get_image_name() {
    local tag=${TAG:-} commit id hash label=${base_image##*[/:@]}
    if [[ -z $tag ]]; then
        commit=$(git rev-parse --short=12 HEAD 2> /dev/null) ||
            exit_with_error "TAG is not set, and there is no git commit for the default tag. Set TAG."
        id=$(get_image_id "$base_image") || exit
        hash=$(sha256sum <<< "$base_image $id ${DRAFT_MODEL:-} ${DRAFT_REVISION:-}${GPU_ARCH:+ $GPU_ARCH}")
        tag=$commit-${label:0:48}-${hash:0:8}
    fi
    echo "${REGISTRY:+$REGISTRY/}${IMAGE:-kimi-mi300x}:$tag"
}
