# Replace CMake's FetchContent, so that nothing is downloaded. Any other of its commands is an error.
function(FetchContent_Declare)
endfunction()

function(FetchContent_MakeAvailable)
endfunction()
