/* Runs AMX's instructions on a CPU without them, from the signal that each raises. It aborts where the unit would fault. */

#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
typedef struct { uint8_t palette, start_row, reserved[14]; uint16_t bytes[16]; uint8_t rows[16]; } Config;
typedef union { uint8_t u8[64]; int8_t i8[64]; uint16_t bf16[32]; int32_t i32[16]; float f32[16]; } Row;

static _Thread_local __attribute__((tls_model("initial-exec"))) struct Unit { Config config; Row tiles[8][16]; } *unit;
_Atomic long products;

static void require(int holds) { if (!holds) abort(); }
static float widened(uint16_t bits) { return (union { uint32_t from; float to; }){(uint32_t)bits << 16}.to; }
static int rows_of(int tile) { require(unit && tile < 8 && unit->config.rows[tile]); return unit->config.rows[tile]; }

static void configure(const Config *config) {
    require(config->palette == 1 && !config->start_row && !memcmp(config->reserved, (uint8_t[14]){0}, 14));
    for (int n = 0; n < 16; n++)
        require(config->rows[n] <= (n < 8 ? 16 : 0) && config->bytes[n] <= 64 && !config->rows[n] == !config->bytes[n]);
    free(unit);
    unit = calloc(1, sizeof *unit);
    unit->config = *config;
}

static void multiply(int sums, int left, int right, int is_float) {
    const uint16_t *bytes = unit->config.bytes;
    require(sums != left && sums != right && left != right && rows_of(sums) == rows_of(left));
    require(bytes[sums] == bytes[right] && bytes[left] == 4 * rows_of(right) && bytes[sums] % 4 == 0);
    for (int row = 0; row < rows_of(sums); row++)
        for (int step = 0; step < rows_of(right); step++) {
            Row *total = &unit->tiles[sums][row], *a = &unit->tiles[left][row], *b = &unit->tiles[right][step];
            for (int n = 0; n < bytes[sums] / 4; n++)
                for (int k = 0; k < (is_float ? 2 : 4); k++)
                    if (is_float) total->f32[n] += widened(a->bf16[2 * step + k]) * widened(b->bf16[2 * n + k]);
                    else total->i32[n] += a->u8[4 * step + k] * b->i8[4 * n + k];
        }
    products++;
}

static void emulate(int signal, siginfo_t *info, void *context) {
    static const int NUMBERED[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                   REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
    require(code[0] == 0xC4 && (code[1] & 31) == 2);
    int prefix = code[2] & 3, mode = code[4] >> 6, tile = code[4] >> 3 & 7, base = code[4] & 7;
    uint8_t *address = NULL;
    int64_t stride = 0;
    if (mode != 3) {
        if (base == 4) {
            int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
            stride = index == 4 ? 0 : registers[NUMBERED[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        require(mode || base != 5);
        address = (uint8_t *)registers[NUMBERED[base | (~code[1] >> 2 & 8)]];
        address += mode == 1 ? *(const int8_t *)next : mode == 2 ? *(const int32_t *)next : 0;
        next += mode == 1 ? 1 : mode == 2 ? 4 : 0;
    }
    switch (code[3] << 2 | prefix) {
    case 0x49 << 2 | NO_PREFIX: /* ldtilecfg, or tilerelease */
        if (address) configure((const Config *)(address + stride));
        else free(unit), unit = NULL;
        break;
    case 0x49 << 2 | PREFIX_F2: /* tilezero */
        memset(unit->tiles[tile], 0, rows_of(tile) * sizeof(Row));
        break;
    case 0x4B << 2 | PREFIX_F2: /* tileloadd */
        for (int n = 0; n < rows_of(tile); n++) memcpy(&unit->tiles[tile][n], address + n * stride, unit->config.bytes[tile]);
        break;
    case 0x4B << 2 | PREFIX_F3: /* tilestored */
        for (int n = 0; n < rows_of(tile); n++) memcpy(address + n * stride, &unit->tiles[tile][n], unit->config.bytes[tile]);
        break;
    case 0x5E << 2 | PREFIX_66: /* tdpbusd */
    case 0x5C << 2 | PREFIX_F3: /* tdpbf16ps */
        multiply(tile, base, ~code[2] >> 3 & 15, code[3] == 0x5C);
        break;
    default:
        abort();
    }
    registers[REG_RIP] = (greg_t)next;
}

__attribute__((constructor)) static void install(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}
