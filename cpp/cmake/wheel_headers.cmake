# Sets `variable` to the include folder of a Python distribution that ships headers, unless the user has set it.
# `marker` is the path of one header, starting at "include/".
function(tensoracle_wheel_headers variable distribution marker)
  if(DEFINED ${variable})
    return()
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.metadata as m; print(next(f.locate() for f in m.files('${distribution}') if str(f).endswith('${marker}')))"
    OUTPUT_VARIABLE header OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no ${distribution}. Install it, or set ${variable}.")
  endif()
  string(REGEX REPLACE "${marker}$" "include" folder "${header}")
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()
