// The wgmma instruction for each width N. Inline PTX must list every register, hence the tables.
#pragma once
#include "numeric.cuh"

namespace ok {

template <int N> struct Wgmma;

#define OK_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define OK_NAMES_32 OK_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OK_NAMES_48 OK_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define OK_NAMES_64 OK_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define OK_NAMES_80 OK_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OK_NAMES_96 OK_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OK_NAMES_112 OK_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define OK_NAMES_128 OK_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define OK_NAMES_144 OK_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define OK_NAMES_160 OK_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define OK_NAMES_176 OK_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define OK_NAMES_192 OK_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define OK_NAMES_208 OK_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define OK_NAMES_224 OK_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define OK_NAMES_240 OK_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define OK_NAMES_256 OK_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define OK_FOUR(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define OK_EIGHT(i) OK_FOUR(i), OK_FOUR(i + 4)
#define OK_SUMS_16 OK_EIGHT(0)
#define OK_SUMS_32 OK_SUMS_16, OK_EIGHT(8)
#define OK_SUMS_48 OK_SUMS_32, OK_EIGHT(16)
#define OK_SUMS_64 OK_SUMS_48, OK_EIGHT(24)
#define OK_SUMS_80 OK_SUMS_64, OK_EIGHT(32)
#define OK_SUMS_96 OK_SUMS_80, OK_EIGHT(40)
#define OK_SUMS_112 OK_SUMS_96, OK_EIGHT(48)
#define OK_SUMS_128 OK_SUMS_112, OK_EIGHT(56)
#define OK_SUMS_144 OK_SUMS_128, OK_EIGHT(64)
#define OK_SUMS_160 OK_SUMS_144, OK_EIGHT(72)
#define OK_SUMS_176 OK_SUMS_160, OK_EIGHT(80)
#define OK_SUMS_192 OK_SUMS_176, OK_EIGHT(88)
#define OK_SUMS_208 OK_SUMS_192, OK_EIGHT(96)
#define OK_SUMS_224 OK_SUMS_208, OK_EIGHT(104)
#define OK_SUMS_240 OK_SUMS_224, OK_EIGHT(112)
#define OK_SUMS_256 OK_SUMS_240, OK_EIGHT(120)

#define OK_OPCODE(N, TYPE) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" OK_NAMES_##N "}, "
#define OK_FOR_TYPE(N, OPERANDS, ...)                                                   \
  static_assert(is_half_float<T>, "wgmma takes float16 or bfloat16 elements");          \
  if constexpr (is_same<T, float16_t>) {                                                \
    asm volatile(OK_OPCODE(N, "f16") OPERANDS : OK_SUMS_##N : __VA_ARGS__ : "memory");  \
  } else {                                                                              \
    asm volatile(OK_OPCODE(N, "bf16") OPERANDS : OK_SUMS_##N : __VA_ARGS__ : "memory"); \
  }

// I0 to I6 name the operands that follow the N / 2 sums.
#define OK_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                                               \
  template <> struct Wgmma<N> {                                                                               \
    /* sum (+)= a * b, both in shared memory, and K-major unless transposed. */                               \
    template <class T, bool ADD, bool A_TRANSPOSED = false, bool B_TRANSPOSED = false>                        \
    static __forceinline__ void shared_a(float (&sum)[N / 2], unsigned long long a, unsigned long long b) {   \
      OK_FOR_TYPE(N, I0 ", " I1 ", " I2 ", 1, 1, " I3 ", " I4 ";", "l"(a), "l"(b), "n"(int(ADD)),             \
                  "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)))                                             \
    }                                                                                                         \
    /* sum (+)= a * b, with a in registers and b N-major if transposed. */                                    \
    template <class T, bool ADD = true, bool B_TRANSPOSED = true>                                             \
    static __forceinline__ void register_a(float (&sum)[N / 2], const unsigned* a, unsigned long long b) {    \
      OK_FOR_TYPE(N, "{" I0 ", " I1 ", " I2 ", " I3 "}, " I4 ", " I5 ", 1, 1, " I6 ";", "r"(a[0]), "r"(a[1]), \
                  "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)), "n"(int(B_TRANSPOSED)))                        \
    }                                                                                                         \
  };

OK_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
OK_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
OK_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
OK_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
OK_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
OK_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
OK_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
OK_WGMMA(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
OK_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
OK_WGMMA(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94")
OK_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
OK_WGMMA(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110")
OK_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
OK_WGMMA(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126")
OK_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

}  // namespace ok
