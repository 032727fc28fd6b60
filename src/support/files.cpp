#include "support/files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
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

Error failure(std::string_view action, const std::filesystem::path& path) { return file_error(action, path, errno); }

bool write_all(const File& file, std::string_view bytes) {
  return file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() && std::fflush(file.get()) == 0;
}

template <typename Transfer, typename Bytes>
bool transfer_all(const Transfer& transfer, int descriptor, std::int64_t position, Bytes bytes) {
  for (std::int64_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count = transfer(descriptor, &bytes[done], bytes.size() - done, position + done);
    if (count == 0) errno = EIO;
    if (count <= 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

}  // namespace

bool read_at(int descriptor, std::int64_t position, std::span<std::byte> bytes) {
  return transfer_all(pread, descriptor, position, bytes);
}

bool write_at(int descriptor, std::int64_t position, std::string_view bytes) {
  return transfer_all(pwrite, descriptor, position, bytes);
}

Error file_error(std::string_view action, const std::filesystem::path& path, int code) {
  return system_error("cannot {} '{}': {}", action, path.string(), std::generic_category().message(code));
}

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
  DraftFile file(path);
  file.write(0, bytes);
  file.commit();
}

DraftFile::DraftFile(const std::filesystem::path& path, int mode) {
  if (path.empty()) throw file_error("write", path, ENOENT);
  std::error_code missing;
  const std::filesystem::file_status old = status(path, missing);
  if (exists(old) && !is_regular_file(old))
    throw system_error("cannot write '{}': it is not a regular file", path.string());
  path_ = exists(old) ? canonical(path) : path;  // a link stays a link
  draft_ = text("{}.{}-{:x}.tmp", path_.string(), getpid(), std::random_device()());
  descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor_ < 0) throw failure("write", path);
  if (exists(old)) permissions(draft_, old.permissions(), missing);
}

DraftFile::~DraftFile() {
  close(descriptor_);
  if (!draft_.empty()) std::remove(draft_.c_str());
}

void DraftFile::write(std::int64_t position, std::string_view bytes) {
  if (!write_at(descriptor_, position, bytes)) throw failure("write", path_);
}

void DraftFile::commit() {
  if (fsync(descriptor_) != 0 || std::rename(draft_.c_str(), path_.c_str()) != 0) throw failure("write", path_);
  draft_.clear();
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
