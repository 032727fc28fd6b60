#include "bundling/stored.hpp"

#include <sstream>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"

namespace bitlathe::bundle {

std::vector<std::string> names_in(const Contents& contents, std::string_view kind) {
  std::set<std::string> names;
  const std::size_t start = kind.size() + 1;
  for (const auto& [path, hash] : contents.files) {
    if (path.starts_with(text("{}/", kind))) names.insert(path.substr(start, path.find('/', start) - start));
  }
  return {names.begin(), names.end()};
}

void store(Draft& draft, const std::string& name, const lang::Program& program) {
  draft.add_file("kernel/" + name,
                 join(program, "", [](const auto& file) { return file->name + '\0' + file->text + '\0'; }));
}

void store(Draft& draft, const std::string& name, const ModelParts& parts) {
  for (const auto& [word, labelled] : parts) {
    for (const auto& [label, bytes] : labelled)
      draft.add_file(text("model/{}/{} {}", name, word, label), std::string(letters_in(bytes)));
  }
}

lang::Program stored_program(const File& file, const std::string& name) {
  const auto found = file.contents().files.find("kernel/" + name);
  std::istringstream parts(found == file.contents().files.end() ? "" : file.blob(found->second));
  lang::Program program;
  for (std::string filename, source; std::getline(parts, filename, '\0') && std::getline(parts, source, '\0');)
    program.push_back(make_source(filename, source));
  if (program.empty()) throw value_error("the bundle '{}' is damaged: it lacks the source of {}", file.name(), name);
  return program;
}

ModelParts stored_model(const File& file, const std::string& name) {
  const std::string folder = text("model/{}/", name);
  ModelParts parts;
  for (const auto& [path, hash] : file.contents().files) {
    const std::size_t gap = path.find(' ', folder.size());
    if (!path.starts_with(folder) || gap == std::string::npos) continue;
    const auto bytes = std::make_shared<std::string>(file.blob(hash));
    parts[path.substr(folder.size(), gap - folder.size())][path.substr(gap + 1)] = {
        {bytes->data(), DType::uint8, {std::ssize(*bytes)}, {1}}, bytes};
  }
  return parts;
}

}  // namespace bitlathe::bundle
