#include "support/files.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>
#include <system_error>

#include "support/error.hpp"

namespace bitlathe {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

Error failure(std::string_view action, const std::filesystem::path& path, int code = errno) {
  return system_error("cannot {} '{}': {}", action, path.string(), std::generic_category().message(code));
}

bool write_all(const File& file, std::string_view bytes) {
  return file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() && std::fflush(file.get()) == 0;
}

}  // namespace

std::string read_file(const std::filesystem::path& path, std::size_t limit) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) throw failure("read", path);
  std::string bytes;
  std::array<char, 1 << 16> chunk{};
  while (std::feof(file.get()) == 0) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get()) != 0) throw failure("read", path);
    if (bytes.size() > limit) throw value_error("'{}' is longer than the limit of {} bytes", path.string(), limit);
  }
  return bytes;
}

void write_file_atomically(const std::filesystem::path& path, std::string_view bytes) {
  std::error_code missing;
  if (std::filesystem::is_other(path, missing)) {  // a rename would replace /dev/null or a pipe
    if (!write_all(File(std::fopen(path.c_str(), "wbe")), bytes)) throw failure("write", path);
    return;
  }
  const std::filesystem::path real = exists(path, missing) ? canonical(path) : path;  // a link stays a link
  const std::string draft = text("{}.{}-{:x}.tmp", real.string(), getpid(), std::random_device()());
  const File file(std::fopen(draft.c_str(), "wbxe"));
  if (!write_all(file, bytes) || fsync(fileno(file.get())) != 0 || std::rename(draft.c_str(), real.c_str()) != 0) {
    const int cause = errno;
    std::remove(draft.c_str());
    throw failure("write", path, cause);
  }
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "bitlathe-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw failure("create", pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace bitlathe
