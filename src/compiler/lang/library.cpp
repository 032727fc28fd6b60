#include <algorithm>

#include "base/support/text.hpp"
#include "compiler/lang/lang.hpp"

namespace bitlathe::lang {

std::shared_ptr<const SourceFile> library_source(std::string_view module) {
  const auto found = std::ranges::find(library_files(), module, &LibraryFile::module);
  if (found == library_files().end()) return nullptr;
  std::string path(module);
  std::ranges::replace(path, '.', '/');
  return make_source(text("kernels/{}.py", path), found->text);
}

}  // namespace bitlathe::lang
