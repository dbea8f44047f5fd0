# Replace CMake's FindPython, which starts the interpreter many times and fails without Python.h.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import sys, sysconfig; print(*sys.version_info[:2], sysconfig.get_path('include'), sep=';', end='')"
  OUTPUT_VARIABLE kpatch_python COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT kpatch_python Python_VERSION_MAJOR Python_VERSION_MINOR Python_INCLUDE_DIRS)
set(Python_FOUND TRUE)

function(Python_add_library name type)
  cmake_parse_arguments(argument "WITH_SOABI" "USE_SABI" "" ${ARGN})
  add_library(${name} ${type} ${argument_UNPARSED_ARGUMENTS})
  target_include_directories(${name} SYSTEM PRIVATE "${Python_INCLUDE_DIRS}")
  if(argument_USE_SABI MATCHES "^3[.]([0-9]+)$")
    math(EXPR argument_USE_SABI "0x03000000 + (${CMAKE_MATCH_1} << 16)" OUTPUT_FORMAT HEXADECIMAL)
  endif()
  if(argument_USE_SABI)
    target_compile_definitions(${name} PRIVATE Py_LIMITED_API=${argument_USE_SABI})
  endif()
endfunction()
