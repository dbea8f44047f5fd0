# Configure vLLM's CMakeLists.txt, renamed to vllm.cmake, without compiling or downloading anything.
# kpatch/native/configure.py sets the KPATCH_* variables, and reads the results.
cmake_minimum_required(VERSION 3.22...3.26)
project(kpatch LANGUAGES CXX)
list(PREPEND CMAKE_MODULE_PATH "${KPATCH_MODULES}")

# vLLM requires 3.26 for FindPython, which is replaced. No policy since 3.22 affects flags.
macro(cmake_minimum_required keyword version)
  if("${version}" VERSION_GREATER 3.26)
    _cmake_minimum_required(${ARGV})
  endif()
endmacro()

# External projects are not built, so their compiler requirement does not apply.
function(message mode)
  if(mode MATCHES "_ERROR$" AND NOT ARGN MATCHES "The DeepGEMM and DeepSelect dependencies use")
    _message(FATAL_ERROR ${ARGN})
  endif()
endfunction()

include(vllm.cmake)

# List each extension module, followed by the libraries that it links.
get_directory_property(targets BUILDSYSTEM_TARGETS)
foreach(target IN LISTS targets)
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "MODULE_LIBRARY")
    get_target_property(libraries ${target} LINK_LIBRARIES)
    file(APPEND "${CMAKE_BINARY_DIR}/modules.txt" "${target};${libraries}\n")
  endif()
endforeach()
