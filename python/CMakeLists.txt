execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; s = u.find_spec('tvm_ffi'); print(s.submodule_search_locations[0] if s else '')"
  OUTPUT_VARIABLE ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
unset(dlpack_folder CACHE)  # an isolated build has it in a new place each time
find_path(dlpack_folder dlpack/dlpack.h HINTS ${ffi_folder}/include REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
add_library(_core MODULE ${sources})
target_include_directories(_core SYSTEM PRIVATE ${Python_INCLUDE_DIRS} ${dlpack_folder})
target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
target_link_libraries(_core PRIVATE bitlathe settings)
unite_folders(_core)
set_target_properties(_core PROPERTIES PREFIX "" SUFFIX ".abi3.so")
install(TARGETS _core LIBRARY DESTINATION .)
