/* Goes at the start of Bochs's CPUID. A leaf that no CPU has lets the guest use a socket of the host's. */
if (EAX == 0x4f504600) {
    static int connection;
    static Bit8u chunk[4096];
    Bit64s count = RDI < sizeof chunk ? RDI : sizeof chunk;
    switch (ECX) {
    case 0: /* Accept: each connection goes on in a copy of the whole machine. */
        signal(SIGCHLD, SIG_IGN);
        while ((connection = accept(atoi(getenv("LISTENER")), 0, 0)) >= 0 && fork()) close(connection);
        break;
    case 1: /* Read. A page fault starts this instruction again, so it must come before the bytes are taken. */
        write_linear_byte(BX_SEG_REG_DS, RSI, 0);
        write_linear_byte(BX_SEG_REG_DS, RSI + count - 1, 0);
        count = read(connection, chunk, count);
        for (int at = 0; at < count; at++) write_linear_byte(BX_SEG_REG_DS, RSI + at, chunk[at]);
        break;
    case 2: /* Write. */
        for (int at = 0; at < count; at++) chunk[at] = read_linear_byte(BX_SEG_REG_DS, RSI + at);
        count = write(connection, chunk, count);
        break;
    default:
        _exit(0);
    }
    RAX = count;
    BX_NEXT_INSTR(i);
}
