# Run by the build: writes the files of ${KERNELS} into ${OUTPUT} as string literals.
file(GLOB_RECURSE files RELATIVE "${KERNELS}" "${KERNELS}/*.py")
set(entries "")
foreach(file IN LISTS files)
  file(READ "${KERNELS}/${file}" content)
  string(REGEX REPLACE "\\.py$" "" module "${file}")
  string(REPLACE "/" "." module "${module}")
  string(APPEND entries "{\"${module}\", R\"kernel(${content})kernel\"sv},\n")
endforeach()
file(READ "${KERNELS}/tuning.txt" table)
file(WRITE "${OUTPUT}" "#include \"compiler/lang/lang.hpp\"
#include \"ops/matmul/tuning.hpp\"

std::string_view bitlathe::shipped_table() { return R\"table(${table})table\"; }

std::span<const bitlathe::lang::LibraryFile> bitlathe::lang::library_files() {
using namespace std::literals;  // to count the letters would take more steps than Clang allows a constant
static constexpr LibraryFile files[] = {
${entries}};
return files;
}
")
