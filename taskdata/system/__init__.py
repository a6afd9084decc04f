"""What any program needs: whole files, locks, threads, shared memory and text from bytes."""
