# Compiles a target's files of each folder as one unit. Most of a file's time goes to templates that its neighbours need
# too. So names in anonymous namespaces must differ within a folder. The small folders below ops, graph and llm join their parents.
function(unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${BITLATHE_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  # These set up a library with macros, or have their own meanings for common names.
  list(FILTER sources EXCLUDE REGEX "support/(text|hash)\\.cpp|lang/(lexer|parser)\\.cpp")
  foreach(source IN LISTS sources)
    if(source MATCHES "/src/(ops|graph|llm)/(matmul|moe|passes|emit|models|speculation)/" OR source MATCHES "/([a-z_]+)/[^/]+$")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
    endif()
  endforeach()
endfunction()
