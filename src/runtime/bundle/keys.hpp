// Ed25519 and BLAKE2b, through libsodium. A key's file is text: "bitlathe public key 1" or "bitlathe secret key 1",
// where 1 is the version, and then 32 bytes in hexadecimal.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe::bundle {

std::string hexadecimal(std::string_view bytes);

// 256 bits of BLAKE2b in hexadecimal, as `b2sum -l 256` prints them.
std::string digest(std::string_view bytes);

using PublicKey = std::string;  // its bytes
inline constexpr std::size_t key_size = 32;
inline constexpr std::size_t seal_size = key_size + 64;

// Writes `path`, which only its owner can read, and the same with ".pub". It replaces neither.
PublicKey make_keys(const std::filesystem::path& path);

std::vector<PublicKey> read_public_keys(const std::vector<std::filesystem::path>& paths);

// Those of the files in BITLATHE_TRUSTED_KEYS. Throws if it is set and one cannot be read.
std::vector<PublicKey> trusted_keys();

// A seal is a public key and then its signature.
std::string seal_of(std::string_view message, const std::filesystem::path& secret_key);
bool is_seal_of(std::string_view message, std::string_view seal);

}  // namespace bitlathe::bundle
