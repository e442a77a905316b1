// Warpgroup matrix products, and the register fragments that go in and come out.
//
// A product's 64 x N sums are spread over 128 threads. Warp w has rows 16w to 16w + 15. Of every
// 16 columns a thread has eight sums, which packed in pairs are one Fragment: the same order that
// ldmatrix, stmatrix and a left operand in registers use.
#pragma once

#include "fusedconv/vector.cuh"

namespace fusedconv::hopper {

constexpr int kWarpgroup = 128;
constexpr int kDepth = 64;             // Elements in a row of a tile in shared memory.
constexpr int kRowBytes = 2 * kDepth;  // Its 16-byte pieces are permuted by the row's number.
constexpr int kStepsPerRow = kDepth / 16;

struct Fragment {
  uint32_t pairs[4];
};

__device__ __forceinline__ uint32_t swizzled(uint32_t tile, int row, int piece) {
  return tile + row * kRowBytes + (piece ^ (row & 7)) * 16;
}

// An operand in shared memory. `across` and `down` are the bytes between 8 x 8 blocks.
__device__ __forceinline__ uint64_t describe_blocks(uint32_t address, int across, int down) {
  return uint64_t(down / 16) << 32 | (across / 16 << 16) + (address & 0x3FFFF) / 16;
}

// An operand of swizzled rows. Adding kNextStep moves it 16 elements along them.
__device__ __forceinline__ uint64_t describe_rows(uint32_t address) {
  return uint64_t{1} << 62 | describe_blocks(address, 16, 8 * kRowBytes);
}
constexpr int kNextStep = 2;

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int Pending>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of these registers past a product's beginning or end.
template <int N>
__device__ __forceinline__ void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int N>
__device__ __forceinline__ void pin(Fragment (&fragments)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(fragments[i / 4].pairs[i % 4])::"memory");
}

// clang-format off
#define FC_SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define FC_SUMS16(i) FC_SUMS4(i), FC_SUMS4(i + 4), FC_SUMS4(i + 8), FC_SUMS4(i + 12)
#define FC_SUMS32 FC_SUMS16(0), FC_SUMS16(16)
#define FC_SUMS64 FC_SUMS32, FC_SUMS16(32), FC_SUMS16(48)
#define FC_SUMS128 FC_SUMS64, FC_SUMS16(64), FC_SUMS16(80), FC_SUMS16(96), FC_SUMS16(112)
#define FC_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define FC_LIST30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" FC_TEN(1) FC_TEN(2)
#define FC_LIST32 "{" FC_LIST30 ",%30,%31}"
#define FC_LIST60 FC_LIST30 FC_TEN(3) FC_TEN(4) FC_TEN(5)
#define FC_LIST64 "{" FC_LIST60 ",%60,%61,%62,%63}"
#define FC_LIST120 FC_LIST60 FC_TEN(6) FC_TEN(7) FC_TEN(8) FC_TEN(9) FC_TEN(10) FC_TEN(11)
#define FC_LIST128 "{" FC_LIST120 ",%120,%121,%122,%123,%124,%125,%126,%127}"
#define FC_PRODUCT(n, arguments, ...)                                                             \
  if constexpr (is_same_v<T, Half>) {                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 " arguments : __VA_ARGS__); \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " arguments : __VA_ARGS__); \
  }
#define FC_LEFT "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3])

// sums += a * transposed b, for 64 x 16 of a and N x 16 of b.
template <class T, int N>
__device__ __forceinline__ void wgmma(float* sums, uint64_t a, uint64_t b) {
  static_assert(N == 64 || N == 128 || N == 256);
  if constexpr (N == 64) {
    FC_PRODUCT(64, FC_LIST32 ", %32, %33, 1, 1, 1, 0, 0;", FC_SUMS32 : "l"(a), "l"(b))
  } else if constexpr (N == 128) {
    FC_PRODUCT(128, FC_LIST64 ", %64, %65, 1, 1, 1, 0, 0;", FC_SUMS64 : "l"(a), "l"(b))
  } else {
    FC_PRODUCT(256, FC_LIST128 ", %128, %129, 1, 1, 1, 0, 0;", FC_SUMS128 : "l"(a), "l"(b))
  }
}

template <class T, int N>
__device__ __forceinline__ void wgmma(float* sums, const Fragment& a, uint64_t b) {
  static_assert(N == 64 || N == 128);
  if constexpr (N == 64) {
    FC_PRODUCT(64, FC_LIST32 ", {%32,%33,%34,%35}, %36, 1, 1, 1, 0;", FC_SUMS32 : FC_LEFT, "l"(b))
  } else {
    FC_PRODUCT(128, FC_LIST64 ", {%64,%65,%66,%67}, %68, 1, 1, 1, 0;", FC_SUMS64 : FC_LEFT, "l"(b))
  }
}

// Each lane names one row of 16 bytes.
template <bool Transposed>
__device__ __forceinline__ Fragment load_fragment(uint32_t row) {
  Fragment f;
#define FC_OUT "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : FC_OUT : "r"(row) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : FC_OUT : "r"(row) : "memory");
  }
  return f;
}

template <bool Transposed>
__device__ __forceinline__ void store_fragment(uint32_t row, const Fragment& a) {
  if constexpr (Transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0,%1,%2,%3};" :: FC_LEFT, "r"(row) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" :: FC_LEFT, "r"(row) : "memory");
  }
}
// clang-format on

// The pair that results may not fall below: zeros, or else minus infinity.
template <class T>
__device__ __forceinline__ uint32_t floor_of(bool relu) {
  return relu ? 0 : is_same_v<T, Half> ? 0xFC00FC00 : 0xFF80FF80;
}

template <class T>
__device__ __forceinline__ Fragment round_fragment(const float* sums, uint32_t floor) {
  Fragment f;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    f.pairs[i] = larger<T>(round_pair<T>(sums[2 * i], sums[2 * i + 1]), floor);
  return f;
}

template <class T>
__device__ __forceinline__ void add_fragment(float* sums, const Fragment& f) {
  const auto values = convert<float>(bit_cast<Pack<T, 8>>(f));
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] += values[i];
}

template <class T>
__device__ __forceinline__ void multiply_by_fragment(float* sums, const Fragment& f) {
  const auto values = convert<float>(bit_cast<Pack<T, 8>>(f));
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] *= values[i];
}

// By two signed bytes. Each is put in the lowest bits of 2^23, which is faster than converting it.
__device__ __forceinline__ void multiply_by_bytes(float* sums, uint16_t bytes) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    sums[i] *=
        __uint_as_float(__byte_perm(bytes ^ 0x8080, 0x4B000000, 0x7440 + i)) - (0x1p23f + 128);
}

template <class T>
__device__ __forceinline__ void apply_gate(Fragment& f, const Fragment& gate) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t closed;
    if constexpr (is_same_v<T, Half>) {
      asm("set.le.u32.f16x2 %0, %1, %2;" : "=r"(closed) : "r"(gate.pairs[i]), "r"(0));
    } else {
      asm("set.le.u32.bf16x2 %0, %1, %2;" : "=r"(closed) : "r"(gate.pairs[i]), "r"(0));
    }
    f.pairs[i] &= ~closed;
  }
}

// For products whose rows are filters and whose columns are pixels.
template <class T>
struct FilterRows {
  int first;  // This thread's two filters are this one and the eighth after it.
  float bias[2];

  __device__ FilterRows(int base, const void* biases)
      : first(base + threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      bias[i] = biases ? float(static_cast<const T*>(biases)[first + 8 * i]) : 0;
  }

  template <int N>
  __device__ __forceinline__ void start(float (&sums)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = bias[i / 2 % 2];
    pin(sums);
  }

  // Which of 16 pixels, and which piece of it, this lane names to a transposed load or store.
  static __device__ int pixel() { return threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8; }
  static __device__ int piece() { return threadIdx.x / kWarpSize * 2 + threadIdx.x / 8 % 2; }
};

}  // namespace fusedconv::hopper
